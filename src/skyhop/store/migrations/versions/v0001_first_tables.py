"""The first tables."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Float, Index, Integer, String, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "settings", Column("key", String, primary_key=True), Column("value", Text, nullable=False)
    )
    op.create_table(
        "clusters",
        Column("id", String, primary_key=True),
        Column("name", String, nullable=False, index=True),
        Column("live_name", String, unique=True),
        Column("owner", String),
        Column("created_at", Float, nullable=False),
        Column("ended_at", Float, index=True),
        Column("doc", Text, nullable=False),
    )
    op.create_table(
        "jobs",
        Column("cluster_id", String, primary_key=True),
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("open", Boolean, nullable=False),
        Column("doc", Text, nullable=False),
        Column("payload", Text),
        Index("ix_jobs_open", "open", "cluster_id"),
    )
    op.create_table(
        "requests",
        Column("id", String, primary_key=True),
        Column("subject", String, nullable=False),
        Column("open", Boolean, nullable=False),
        Column("created_at", Float, nullable=False, index=True),
        Column("doc", Text, nullable=False),
        Index("ix_requests_open", "subject", "open"),
    )
    op.create_table(
        "events",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("subject", String, nullable=False, index=True),
        Column("doc", Text, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "managed_jobs",
        Column("id", Integer, primary_key=True),
        Column("name", String, nullable=False, index=True),
        Column("user_name", String, nullable=False),
        Column("pool", String),
        Column("status", String, nullable=False),
        Column("submitted_at", Float, nullable=False),
        Column("closed_at", Float, index=True),
        Column("doc", Text, nullable=False),
        Column("spec", Text),
        Index("ix_managed_jobs_status", "user_name", "status"),
        Index("ix_managed_jobs_pool", "pool", "status"),
        sqlite_autoincrement=True,
    )
    op.create_table("pools", Column("name", String, primary_key=True), Column("doc", Text, nullable=False))
    op.create_table("volumes", Column("name", String, primary_key=True), Column("doc", Text, nullable=False))
    op.create_table(
        "blobs",
        Column("hash", String, primary_key=True),
        Column("pack", String, nullable=False, index=True),
        Column("start", BigInteger, nullable=False),
        Column("size", BigInteger, nullable=False),
    )
    op.create_table("trees", Column("id", String, primary_key=True), Column("used_at", Float, nullable=False))
