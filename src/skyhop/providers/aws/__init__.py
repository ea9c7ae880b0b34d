"""Amazon EC2. Importing this is cheap: the SDK is loaded by the first call."""

from skyhop.providers.aws.provider import AWSProvider as AWSProvider
