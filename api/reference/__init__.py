"""The API's reference: its OpenAPI document, an example for each route, and the page at `/docs` that shows them."""
