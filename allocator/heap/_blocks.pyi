from enum import IntEnum

class State(IntEnum):
    FREE = 0
    ALLOCATED = 1
    PENDING = 2
    FROZEN = 3
    VACANT = 4

class Fit(IntEnum):
    NEW = 0
    SNUG = 1
    SPLIT = 2
    LOOSE = 3
    ANY = 4

class SizeClass(IntEnum):
    SMALL = 0
    LARGE = 1
    MEDIUM = 2
