"""How a library's process answers `race.Side`: one line of JSON for each line that it reads.

A work is a function that sets something up, and returns the call to time.
"""

import json
import os
import sys
import time


def serve(*works):
    named, ready = {work.__name__: work for work in works}, {}
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    for line in sys.stdin:
        request = json.loads(line)
        if request["fresh"]:
            ready.clear()
        key = json.dumps([request["work"], request["options"]])
        if key not in ready:
            ready[key] = named[request["work"]](**request["options"])
        seconds = []
        for _ in range(request["repeat"]):
            started = time.perf_counter()
            result = ready[key]()
            seconds.append(time.perf_counter() - started)
        print(json.dumps([seconds, result], default=repr), file=replies, flush=True)


def play(env, actor, seed=None):
    """The return of one episode. `actor` takes an observation and the last reward."""
    (observation, _), reward, over, total = env.reset(seed=seed), 0.0, False, 0.0
    while not over:
        observation, reward, *ends, _ = env.step(actor(observation, reward))
        over, total = any(ends), total + float(reward)
    return total
