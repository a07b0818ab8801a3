"""Answers each line of input with the service's status, far quicker than a command could."""

import json
import sys

from aviary.cluster.connection import join_cluster
from aviary.errors import SetupError

join_cluster(sys.argv[1])

import ray  # noqa: E402

from aviary.deployers.ray.control import RayControl  # noqa: E402
from aviary.service.control import GetStatus  # noqa: E402


def look():
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    actors = [actor for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]
    service = RayControl.find()
    extras = {
        "placement_groups": len(groups),
        "actors": {actor["Pid"]: actor["ActorClassName"] for actor in actors},
    }
    return (service.run(GetStatus()) if service else {}) | extras


for _ in sys.stdin:
    try:
        status = look()
    except SetupError:  # The coordinator was ended while it was being asked.
        status = look()
    print("status", json.dumps(status), flush=True)
