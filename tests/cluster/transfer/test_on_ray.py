"""A prefill replica of another deployment, under Ray's TLS, that scales to zero and back."""

import pytest

from tests.cluster.api.fronts import write_certificate
from tests.cluster.servers import Server, wait_for

pytestmark = pytest.mark.ray


def test_a_prefill_replica_follows_its_own_demand(tiny_llama, tmp_path, check_parity):
    certificate, key = map(str, write_certificate(tmp_path))
    tls = {"SERVER_CERT": certificate, "SERVER_KEY": key, "CA_CERT": certificate}
    environment = {"RAY_USE_TLS": "1"} | {f"RAY_TLS_{name}": path for name, path in tls.items()}
    settings = {
        "prefill_replicas": "0:1",
        "prefill_threshold": 64,
        "num_blocks": 256,
        "autoscaling": {"upscale_delay_s": 0, "downscale_delay_s": 3},
    }
    with Server(tmp_path, tiny_llama, environment, **settings) as server, server.client() as client:
        salts = map(str, range(10**6))

        def roles():
            client.generate([5, 6], max_new_tokens=1)  # which is no demand on a prefill replica
            return [replica.role for replica in server.status().replicas]

        def is_split():
            reply = client.generate([7] * 100, max_new_tokens=1, cache_salt=next(salts))
            assert reply.usage.cached_tokens == 0
            return any(replica.fetched_tokens for replica in server.status().replicas)

        wait_for(lambda: roles() == ["decode"] and not server.status().pending, "it to scale down")
        wait_for(is_split, "long prompts to wake it")
        assert "# TYPE shoal_prefill_replica_ready gauge" in server.http.get("/metrics").text
        check_parity(server)
        assert server.status().last_death is None
