# Save as .gitlab-ci.yml. Set ENGINESMITH_GIT_URL, ENGINESMITH_SERVER and a masked ENGINESMITH_TOKEN
# as CI/CD variables. The runner must be able to reach your gateway.
engines:
  image: python:3.11
  script:
    - pip install "enginesmith[torch] @ git+$ENGINESMITH_GIT_URL"
    - enginesmith build --junit build/junit.xml
  artifacts:
    when: always
    paths:
      - build/*/*.tgz
      - build/*/*.html
    reports:
      junit: build/junit.xml
