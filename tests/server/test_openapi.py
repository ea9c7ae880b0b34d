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
