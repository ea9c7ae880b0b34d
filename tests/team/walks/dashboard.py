"""The dashboard's files, and its private routes."""

from tests.team.walk import LOGGED_IN, PUBLIC, READERS, Walk

_API = "/api/v1/dashboard"
_LOG, _ALICES_LOG = f"GET {_API}/logs/{{cluster_id}}/{{job_id}}", f"{_API}/logs/a11ce/1"

WALKS = [
    Walk("GET /", PUBLIC),
    Walk("GET /dashboard", PUBLIC),
    Walk("GET /dashboard/{name:path}", PUBLIC, "/dashboard/main.js"),
    Walk(_LOG, READERS, _ALICES_LOG),
    Walk(f"{_LOG}/size", READERS, f"{_ALICES_LOG}/size"),
    Walk(f"{_LOG}/search", READERS, f"{_ALICES_LOG}/search?text=a"),
    Walk(f"GET {_API}/jobs/{{job_id}}", READERS),
    Walk(f"GET {_API}/jobs/{{job_id}}/task-file", READERS),
    Walk(f"GET {_API}/clusters/{{name}}", READERS),
    Walk(f"GET {_API}/gpus", LOGGED_IN),
    Walk(f"POST {_API}/cost", LOGGED_IN, body={"edges": [0, 2**33]}),
]
