# A replica of tsubu-serve on each GPU. docs/serving.md has the commands.
http_options:
  host: 127.0.0.1 # for another address, set TSUBU_API_KEY on every node before Ray starts
  port: 8000

applications:
  - name: tsubu
    import_path: tsubu_runtime.serve.cluster:build
    args:
      engines: /engines/small # the same path on every node
      # threads: 4 # the most cores for each replica; Ray reserves num_cpus, but does not hold a replica to it
      # fit_sizes: true # take sizes that are no bucket, such as 1024x1024
      # public_url: https://example.com/tsubu # behind a proxy, the address that links start with
    deployments:
      - name: tsubu
        num_replicas: 2
        ray_actor_options: { num_cpus: 1, num_gpus: 1 }
        max_ongoing_requests: 16 # for each replica: a batch running, and one gathering
        max_queued_requests: 64 # for each proxy, when every replica is full
        backpressure_config: { status_code: 429, retry_after_s: 2 }
        graceful_shutdown_timeout_s: 600
