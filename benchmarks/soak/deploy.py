"""Deploys as the chart does, with gateways that listen themselves on this node.

python -m benchmarks.soak.deploy HEAD_ADDRESS OWN_ADDRESS CONFIG_AS_JSON
"""

import json
import sys

import ray
from ray import serve

from shoal.cluster.app import assemble
from shoal.cluster.config.model import Config
from shoal.cluster.on_ray.site import Site

if __name__ == "__main__":
    head, own, settings = sys.argv[1:]
    ray.init(address=head, _node_ip_address=own, log_to_driver=False)
    site = Site(direct=True, node_id=ray.get_runtime_context().get_node_id())
    serve.start(proxy_location="Disabled")
    application = assemble(Config(**json.loads(settings)), site)
    serve.run_many(
        [serve.RunTarget(application, "shoal", route_prefix=None)],
        wait_for_applications_running=False,
    )
