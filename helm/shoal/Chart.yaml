apiVersion: v2
name: shoal
description: Serves a Hugging Face language model with Shoal, as a KubeRay RayService
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
keywords: [llm, inference, ray]
annotations:
  shoal/ray-version: 2.61.0
