"""What an admin policy adds to a call."""

from bench import Row, median, sandbox

POLICY = """
import sky

class Policy(sky.AdminPolicy):
    @classmethod
    def validate_and_mutate(cls, request):
        return sky.MutatedUserRequest(request.task, request.skypilot_config)
"""


def rows(options):
    with sandbox(PYTHONPATH=".") as sky:

        def dry_run():
            return sky.seconds("launch", "--dryrun", "--infra", "local", "true")

        (sky.cwd / "rules.py").write_text(POLICY)
        dry_run()
        without = median(dry_run, options.rounds)
        sky.configure(admin_policy="rules.Policy")
        yield Row("dry run that starts a policy's process", dry_run(), without, "no policy")
        yield Row("dry run with a policy", median(dry_run, options.rounds), without, "no policy")
