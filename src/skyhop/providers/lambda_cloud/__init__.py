"""Lambda Cloud, through its REST API."""

from skyhop.providers.lambda_cloud.provider import LambdaProvider as LambdaProvider
