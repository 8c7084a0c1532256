"""Run it with: rankwire run -n 2 -- python hello.py"""

import rankwire

rankwire.init()
me = rankwire.me()
neighbour = (me.rank + 1) % len(rankwire.workers())
print(f"{me.name} got {rankwire.rpc_sync(neighbour, pow, args=(2, 10))}")
future = rankwire.rpc_async(neighbour, lambda: rankwire.me().name)
print(f"{me.name} called {future.wait()}")
rankwire.shutdown()
