from pathlib import Path

import jsonschema

from skyhop.server import openapi
from skyhop.server.app import create_app


def test_the_document_states_what_the_routes_check_themselves():
    components = openapi.document(create_app(None, None).routes)["components"]
    assert openapi._RULES.keys() <= components["schemas"].keys()
    call = jsonschema.Draft202012Validator(
        {"$ref": "#/components/schemas/ClusterCall", "components": components}
    )
    valid = {"caller": {"request_id": "0123-abcd"}, "cluster_name": "dev.1", "grace_s": None}
    assert call.is_valid(valid)
    for change in ({"caller": {"request_id": "1"}}, {"cluster_name": "1 a"}, {"grace_s": -1}):
        assert not call.is_valid(valid | change)


def test_released_operations_keep_their_ids():
    """A client that is generated from the document takes its methods' names from them."""
    paths = openapi.document(create_app(None, None).routes)["paths"]
    ids = {operation["operationId"] for path in paths.values() for operation in path.values()}
    assert set(Path(__file__).with_name("operation_ids.txt").read_text().split()) - ids == set()
