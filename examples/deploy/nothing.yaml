# Deploying this deletes every application that `serve deploy` made, once its requests have ended.
# `serve shutdown` would cut them off.
applications: []
