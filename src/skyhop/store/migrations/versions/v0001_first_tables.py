"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "settings",
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
    )
    op.create_table(
        "clusters",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("name", sa.String, nullable=False, index=True),
        sa.Column("live_name", sa.String, unique=True),
        sa.Column("owner", sa.String),
        sa.Column("created_at", sa.Float, nullable=False),
        sa.Column("ended_at", sa.Float, index=True),
        sa.Column("doc", sa.Text, nullable=False),
    )
    op.create_table(
        "jobs",
        sa.Column("cluster_id", sa.String, primary_key=True),
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("open", sa.Boolean, nullable=False),
        sa.Column("doc", sa.Text, nullable=False),
        sa.Column("payload", sa.Text),
        sa.Index("ix_jobs_open", "open", "cluster_id"),
    )
    op.create_table(
        "requests",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("subject", sa.String, nullable=False),
        sa.Column("open", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.Float, nullable=False, index=True),
        sa.Column("doc", sa.Text, nullable=False),
        sa.Index("ix_requests_open", "subject", "open"),
    )
    op.create_table(
        "events",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("subject", sa.String, nullable=False, index=True),
        sa.Column("doc", sa.Text, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "managed_jobs",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.String, nullable=False, index=True),
        sa.Column("user_name", sa.String, nullable=False),
        sa.Column("pool", sa.String),
        sa.Column("status", sa.String, nullable=False),
        sa.Column("submitted_at", sa.Float, nullable=False),
        sa.Column("closed_at", sa.Float, index=True),
        sa.Column("doc", sa.Text, nullable=False),
        sa.Column("spec", sa.Text),
        sa.Index("ix_managed_jobs_status", "user_name", "status"),
        sa.Index("ix_managed_jobs_pool", "pool", "status"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "pools",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("doc", sa.Text, nullable=False),
    )
    op.create_table(
        "volumes",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("doc", sa.Text, nullable=False),
    )
    op.create_table(
        "blobs",
        sa.Column("hash", sa.String, primary_key=True),
        sa.Column("pack", sa.String, nullable=False, index=True),
        sa.Column("start", sa.BigInteger, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "trees",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("used_at", sa.Float, nullable=False),
    )
