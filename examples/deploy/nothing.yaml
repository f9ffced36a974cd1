# Deploying this deletes every application, once its requests have ended. `serve shutdown` would cut them off.
applications: []
