"""The playground's node provider. Ray's autoscaler imports it."""

import secrets

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class Provider(FakeMultiNodeProvider):
    """Ray's fake provider, with random node ids as on a real cluster. Its own differ only in the last digits."""

    def _next_hex_node_id(self) -> str:
        return secrets.token_hex(28)
