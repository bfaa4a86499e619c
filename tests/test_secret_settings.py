from trl_ext.secret_settings import without_secrets


def test_secrets_are_found_in_lists():
    settings = {"mix": [{"name": "a", "api_key": "k"}], "urls": ["https://me:pw@example.org", "plain"], "n": [1]}
    hidden = {"mix": [{"name": "a", "api_key": "<hidden>"}], "urls": ["<hidden>", "plain"], "n": [1]}
    assert without_secrets(settings) == hidden
