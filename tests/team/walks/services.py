from skyhop.placement.plan import Access
from skyhop.spec.service_settings import ReplicaPolicy, ServiceSettings
from skyhop.spec.task import parse_task
from skyhop.store import service_rows
from skyhop.store.managed import AdmittedTask
from skyhop.store.services import Service, Version
from tests.team.walk import CALLER, LOGGED_IN, OWNERS, READERS, USERS, Walk

# It has no `service`, so whoever gets past the guard is refused before a load balancer starts.
CALL = {"caller": CALLER, "name": "alices", "task": {"run": "true"}}

WALKS = [
    Walk("GET /api/v1/services", LOGGED_IN, "/api/v1/services?all_users=true"),
    Walk("GET /api/v1/services/{name}/log", READERS),
    Walk("POST /api/v1/services/up", USERS, body=CALL | {"name": "new"}),
    Walk("POST /api/v1/services/update", OWNERS, body=CALL),
    Walk("POST /api/v1/services/rollback", OWNERS, body={"caller": CALLER, "name": "alices"}),
    Walk("POST /api/v1/services/terminate-replica", OWNERS, body={"name": "alices", "replica_id": 1}),
    Walk("POST /api/v1/services/down", OWNERS, body={"names": ["alices"]}),
]


def seed(db):
    [task] = parse_task({"run": "true"}).dag.tasks
    version = Version(
        1, 0, AdmittedTask(task, Access()), ServiceSettings(80, replica_policy=ReplicaPolicy(0, 0)), 300
    )
    service_rows.save(db, Service("alices", "a11ce", "alice", 0, (version,), "127.0.0.1", None))
