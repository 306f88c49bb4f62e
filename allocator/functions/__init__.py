"""Graphed functions and loops, built on captures that can be cut for an eager call.

`Dispatcher.run`, in `dispatch.py`, decides how each call of `graphed`, or step of `scan`, runs. A
call replays only if it passes the guards of a graph. A guard says how to fetch one value that a run
has read, and what that value must be like. `python/` makes and checks guards, `capture/` makes and
replays graphs, and `dynamic/`, `loops/` and `explain/` build on both.

1. The warm-up is watched, to learn whether the function is clean and which arrays move. `Churn`
   decides when watching and capturing cannot pay.
2. The capture is watched too, and its guards are the ones that count. What the function returned
   and assigned becomes a `Recipe`, the steps that make those again. It is then undone, so that this
   call ends as a replay does.
3. A replay allocates the results, points the nodes that name them or an argument at this call's
   arrays, launches, and follows the recipe.
"""
