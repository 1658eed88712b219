package e2b

// envdVersion is the release of envd that the SDKs are told of. They use only the features that it has.
const envdVersion = "0.6.4"

var healthRoutes = []route{
	{pattern: "GET /health", action: "health", scope: guest, serve: (*call).sendNoContent},
}
