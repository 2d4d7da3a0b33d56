# The image has your module in its working folder, and a DSN that all pods can reach.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  replicas: 2
  selector:
    matchLabels: {app: orders}
  template:
    metadata:
      labels: {app: orders}
    spec:
      # At least --shutdown-timeout (10) plus 15.
      terminationGracePeriodSeconds: 30
      containers:
        - name: worker
          image: orders:1.0
          # With --processes, a recycle does not restart the container, so it meets no back-off.
          command: ["nexus-trio", "consume", "orders:worker", "--processes", "2"]
          env:
            - {name: NEXUS_TRIO_MEMORY_LIMIT, value: "80%"}
            - {name: NEXUS_TRIO_TIME_LIMIT, value: "3600"}
            - {name: NEXUS_TRIO_HEALTH, value: "0.0.0.0:8080"}
            - {name: NEXUS_TRIO_LOG_FORMAT, value: "json"}
          ports:
            - {name: health, containerPort: 8080}
          resources:
            limits: {memory: 1Gi}
          startupProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
