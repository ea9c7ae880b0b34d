"""Samsung Cloud Platform (version 2) for skyhop. The command imports this file, so it imports no provider."""

from skyhop.providers.declaration import TEXT, VM_KEYS, Declaration, Fields, MapOf, Number

DECLARATION = Declaration(
    name="scp",
    title="SCP",
    provider="skyhop_scp.provider:SCPProvider",
    rented=True,
    secret_variables=["SCP_ACCESS_KEY", "SCP_SECRET_KEY"],
    config=Fields({**VM_KEYS, "subnet_ids": MapOf(TEXT), "prices": MapOf(Number(0))}),
    team_keys=["labels"],
)
