"""Rotated keys."""

from alembic import op
from sqlalchemy import Column, String, Text

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "credentials", Column("id", String, primary_key=True), Column("doc", Text, nullable=False)
    )
