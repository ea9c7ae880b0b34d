"""A plugin that declares all that it can. With the folder above on `sys.path`, it is installed."""

from skyhop.providers.declaration import TEXT, VM_KEYS, Declaration, Fields, Integer

DECLARATION = Declaration(
    name="acme",
    title="ACME",
    aliases=["ac"],
    provider="skyhop_acme.provider:AcmeProvider",
    rented=True,
    variables=["ACME_PROFILE"],
    path_variables=["ACME_LOG"],
    secret_variables=["ACME_API_KEY"],
    profile_variable="ACME_PROFILE",
    config=Fields({**VM_KEYS, "size": Integer(1), "project": TEXT, "gateway": TEXT}),
    server_keys=["gateway"],
    team_keys=["size"],
    volume_types=["acme-disk"],
    disk_volume_types=["acme-disk"],
    bucket_url_pattern="acme://",
)
