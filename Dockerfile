# The server's image, for `skyhop api deploy` and the Helm chart:  docker build -t REGISTRY/skyhop:TAG .
FROM debian:bookworm-slim

# OpenSSH is for SSH hosts and Slurm, and git for workdirs that are repositories.
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3 python3-venv ca-certificates openssh-client git \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --home-dir /state skyhop && install -d -o skyhop -g skyhop /state

ARG EXTRAS=postgres
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN python3 -m venv /opt/skyhop && /opt/skyhop/bin/pip install --no-cache-dir "/source[$EXTRAS]" && rm -r /source

ENV PATH=/opt/skyhop/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENV SKYHOP_HOME=/state/skyhop
USER 10001
EXPOSE 46580
CMD ["skyhop", "api", "start", "--deploy", "--foreground", "--host", "0.0.0.0", "--port", "46580"]
