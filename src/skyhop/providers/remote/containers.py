"""A node as a Docker or Podman container on a host."""

from __future__ import annotations

import asyncio
import re
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from skyhop.node.boot import Boot
from skyhop.placement.plan import Access, RegistryLogin
from skyhop.providers import images
from skyhop.providers.error_text import extract_cause
from skyhop.providers.remote.connections import SshClient
from skyhop.spec.config import get_nested
from skyhop.spec.errors import AccessDenied, InvalidRequest, NoCapacity, ProviderError
from skyhop.spec.types import ResourceSpec

ROOT = "/tmp/.skyhop"  # inside the container, where any user can write
ENGINE_TIMEOUT_S = 30
_RETRY_S = 2
_RESERVED_OPTIONS = re.compile("--(rm|name|entrypoint|restart|detach|tty)|-(d|t|it|ti)")
_NOT_UP = re.compile(r"daemon running|cannot connect to|connection refused|failed to connect", re.IGNORECASE)
_REFUSED = re.compile(r"denied|unauthorized|authentication|auth credentials|not found|unknown|invalid", re.I)


@dataclass(frozen=True)
class ContainerSpec:
    engine: str
    name: str
    image: str
    memory_mb: int
    maker: str  # of its GPUs: NVIDIA, AMD, or empty
    options: Sequence[str] = ()
    mount_points: Sequence[str] = ()
    login: RegistryLogin | None = field(default=None, repr=False)

    def arguments(self, boot: Boot) -> list[str]:
        """What follows `create`, but for NVIDIA's devices, which the host chooses."""
        given = {word.partition("=")[0] for word in self.options}
        words = ["--name", self.name, "--shm-size", f"{max(64, self.memory_mb)}m"]
        if not given & {"--net", "--network"}:
            words += ["--network", "host"]
        if self.maker == "AMD":
            group = "keep-groups" if self.engine == "podman" else "video"
            words += ["--device", "/dev/kfd", "--device", "/dev/dri", "--group-add", group]
        # CUDA images ask for every device, and get them where NVIDIA's runtime is the default.
        env = boot.env if self.maker == "NVIDIA" else {**boot.env, "NVIDIA_VISIBLE_DEVICES": "void"}
        for name, value in env.items():
            words += ["--env", f"{name}={value}"]
        return [*words, *self.options, "--entrypoint", boot.argv[0], self.image, *boot.argv[1:]]

    def credentials(self) -> str | None:
        """The content of a config.json. Without a password, the host's own login is used."""
        if not self.login or not self.login.password:
            return None
        hub_key = "https://index.docker.io/v1/" if self.engine == "docker" else images.HUB
        return images.docker_config(self.login, hub_key=hub_key)


def exec_prefix(engine: str, name: str, *, tty: bool) -> list[str]:
    terminal = ("-t", "--env", "TERM", "--detach-keys", "ctrl-^,ctrl-_") if tty else ()
    return [engine, "exec", "-i", *terminal, name]


def named_image(resources: ResourceSpec, region: str | None = None) -> str | None:
    named = resources.image_id
    if isinstance(named, dict):
        named = named.get(region or "") or named.get("docker") or named.get("*")
    return named.removeprefix("docker:") if named and not named.startswith("skypilot:") else None


def full_name(image: str, login: RegistryLogin | None, engine: str) -> str:
    """Puts the login's registry, or for Podman Docker Hub, in front of a name that has none."""
    qualified = images.qualify(image, login)
    for name in (image, qualified):
        if not re.fullmatch(r"[A-Za-z0-9][\w.:/@+-]{0,511}", name, re.ASCII):
            raise InvalidRequest(
                f"{name!r} is not the name of an image.", hint="Correct the task's image_id."
            )
    needs_hub = engine == "podman" and not images.names_registry(qualified)
    return f"{images.HUB}/{qualified}" if needs_hub else qualified


def run_options(access: Access) -> list[str]:
    key = ("docker", "run_options")
    given = get_nested(access.overrides, key, None)
    given = get_nested(access.config, key, ()) if given is None else given
    texts = [given] if isinstance(given, str) else given
    try:
        words = [word for text in texts for word in shlex.split(text)]
    except ValueError as error:
        message = f"docker.run_options cannot be split into words: {error}."
        raise InvalidRequest(message, hint="Correct it.") from None
    for word in words:
        if _RESERVED_OPTIONS.fullmatch(option := word.partition("=")[0]):
            cause = "skyhop starts and removes the container itself"
            raise InvalidRequest(
                f"docker.run_options cannot have {option}, because {cause}.", hint="Remove it."
            )
    return words


async def wait_for_engine(remote: SshClient, engine: str, on_wait: Callable[[str], None]) -> None:
    """Waits until the engine answers. Each try logs in again, to pick up a group that was just joined."""
    host, deadline = remote.target.host, time.monotonic() + ENGINE_TIMEOUT_S
    while (result := await remote.run(f"{engine} version", timeout_s=60)).code:
        output = result.stderr.decode(errors="replace")
        denied = "permission denied" in output.lower()
        if not denied and not _NOT_UP.search(output):
            raise NoCapacity(f"{engine} does not work on {host}: {result.cause}.")
        if time.monotonic() < deadline:
            on_wait(f"Waiting for {'access to ' if denied else ''}the {engine} daemon on {host}")
            await asyncio.sleep(_RETRY_S)
            remote.renew()
        elif denied:
            message = f"After {ENGINE_TIMEOUT_S} s, your user on {host} still may not use {engine}"
            raise AccessDenied(f"{message}: {result.cause}.", hint="Have it added to the docker group.")
        else:
            message = f"After {ENGINE_TIMEOUT_S} s, the {engine} daemon on {host} still does not answer"
            raise NoCapacity(f"{message}: {result.cause}.", hint="Start it.")


def failure(text: str, image: str, host: str) -> ProviderError:
    """The error for a keeper's `failure` line, which has the step that failed and the engine's output."""
    step, _, output = text.strip().partition(" ")
    if step == "pull":
        message = f"{host} cannot pull the image {image}: {extract_cause(output)}."
        hint = "Check its name and, if it is private, the SKYPILOT_DOCKER_* secrets."
        return InvalidRequest(message, hint=hint) if _REFUSED.search(output) else NoCapacity(message)
    if re.search(r"device driver|CDI device|nvidia-container", output):
        hint = "GPUs in containers need the NVIDIA Container Toolkit on the host."
    elif re.search(r"executable file.* not found", output):
        hint = "The image needs `sh`."
    else:
        hint = "Check the image and docker.run_options."
    return InvalidRequest(f"{host} cannot {step} a container of {image}: {extract_cause(output)}.", hint=hint)
