# Only for finding the workers to scrape, those that are not ready included.
apiVersion: v1
kind: Service
metadata:
  name: embedstream
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - {name: metrics, port: 9400, targetPort: metrics}
