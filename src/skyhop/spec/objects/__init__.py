"""The mutable objects of the SDK, as SkyPilot's scripts and admin policies know them."""

from skyhop.spec.objects.dag import Dag as Dag
from skyhop.spec.objects.dag import DagExecution as DagExecution
from skyhop.spec.objects.dag import dag_from_spec as dag_from_spec
from skyhop.spec.objects.dag import to_spec as to_spec
from skyhop.spec.objects.resources import AutostopWaitFor as AutostopWaitFor
from skyhop.spec.objects.resources import Resources as Resources
from skyhop.spec.objects.storage import FileMountType as FileMountType
from skyhop.spec.objects.storage import Storage as Storage
from skyhop.spec.objects.storage import StorageMode as StorageMode
from skyhop.spec.objects.storage import StoreType as StoreType
from skyhop.spec.objects.storage import Volume as Volume
from skyhop.spec.objects.task import Task as Task
from skyhop.spec.objects.task import from_spec as from_spec
