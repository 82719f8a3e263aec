repo:
  namespace: offramp
  api: v2.0
