# Runs a program in three pods. Change the image to one that has gradwire and your program, then:
#
#   kubectl create secret generic gradwire --from-literal=key="$(openssl rand -hex 32)"
#   kubectl apply -f examples/launchers/kubernetes.yaml
#
# The program needs only gradwire.cluster(), or rpc.init_rpc("worker{rank}").
apiVersion: v1
kind: Service
metadata:
  name: gradwire
spec:
  clusterIP: None # gives each pod a name of its own
  publishNotReadyAddresses: true
  selector:
    job-name: gradwire
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gradwire
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimitPerIndex: 0 # a lost pod stays lost, and the others go on
  template:
    spec:
      subdomain: gradwire
      restartPolicy: Never
      containers:
        - name: worker
          image: example.com/your-image:latest
          command: [python, -u, train.py]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "3"
            - name: MASTER_ADDR
              value: gradwire-0.gradwire
            - name: MASTER_PORT
              value: "29500"
            - name: GRADWIRE_KEY
              valueFrom:
                secretKeyRef:
                  name: gradwire
                  key: key
          resources:
            limits:
              cpu: "4"
              memory: 16Gi
