"""An environment with an outage, and a reward, for evaluations that are run more than once."""


class Flaky:
    """Succeeds in one turn. While `failures` is a list, a third of its held-out episodes raise and are noted there."""

    failures = None

    def __init__(self, api_key=""):
        self._api_key = api_key

    def reset(self, *, seed, options):
        self._fails = self.failures is not None and options["evaluation"] and options["noise_seed"] % 3 == 0
        return "1", {}

    def step(self, reply):
        if self._fails:
            self.failures.append(reply)
            raise ConnectionError(f"no answer to the request with key={self._api_key}")
        return "", 1.0, True, False, {"success": True}


def even_length(completions, **_):
    return [float(len(text) % 2 == 0) for text in completions]
