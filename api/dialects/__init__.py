"""The APIs that clients speak. Each turns its requests into a job, and chunks into its replies, and does no more."""

from api.dialects import chat, completions

DIALECTS = {dialect.name: dialect for dialect in (chat.DIALECT, completions.DIALECT)}
