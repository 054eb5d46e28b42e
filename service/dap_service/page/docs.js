// BentoML serves Swagger UI's files. Without a validator, it calls no other host.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#api", validatorUrl: null });
