"""The environment variables that back ends read. A cluster stores them, to be reached the same way later."""

from __future__ import annotations

import os
from collections.abc import Mapping

_PATH_LISTS = (
    *("KUBECONFIG", "GPUHUNT_CATALOG_DIR"),
    *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CA_BUNDLE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *(
        "GOOGLE_APPLICATION_CREDENTIALS",
        "AZURE_FEDERATED_TOKEN_FILE",
        "OCI_CONFIG_FILE",
        "OCI_CLI_CONFIG_FILE",
    ),
)
_PLAIN = (
    *("HOME", "PATH", "USER", "LOGNAME", "LANG", "LC_ALL", "TMPDIR", "SSH_AUTH_SOCK", "SLURM_CONF"),
    *("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "https_proxy", "http_proxy", "no_proxy"),
    *("CUSTOM_GPU_RESOURCE_KEY", "SKYPILOT_IN_CLUSTER_CONTEXT_NAME", "SKYPILOT_IN_CLUSTER_NAMESPACE"),
    *("AWS_PROFILE", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_EC2"),
    *("AWS_EC2_METADATA_DISABLED", "AWS_ROLE_ARN", "AWS_ROLE_SESSION_NAME"),
    *("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
    *("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "RUNPOD_API_BASE_URL", "GPUHUNT_CATALOG_URL"),
    *("CLOUDSDK_CONFIG", "CLOUDSDK_CORE_PROJECT", "CLOUDSDK_ACTIVE_CONFIG_NAME", "GOOGLE_CLOUD_PROJECT"),
    *("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", "OCI_CLI_PROFILE", "OCI_CLI_ENDPOINT"),
    *(
        "AZURE_CONFIG_DIR",
        "AZURE_SUBSCRIPTION_ID",
        "AZURE_TENANT_ID",
        "AZURE_CLIENT_ID",
        "AZURE_AUTHORITY_HOST",
    ),
)
# No reply shows them, and a client sends none of its variables to a remote server.
SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "RUNPOD_API_KEY")


def backend_env(environ: Mapping[str, str]) -> dict[str, str]:
    env = {name: environ[name] for name in (*_PLAIN, *SECRET_VARIABLES) if name in environ}
    # Its older name, which buckets honour too: machines must not go to another account than theirs.
    if not env.get("AWS_PROFILE") and (profile := environ.get("AWS_DEFAULT_PROFILE")):
        env["AWS_PROFILE"] = profile
    for name in _PATH_LISTS:
        if paths := [path for path in environ.get(name, "").split(os.pathsep) if path]:
            env[name] = os.pathsep.join(os.path.abspath(os.path.expanduser(path)) for path in paths)
    return env
