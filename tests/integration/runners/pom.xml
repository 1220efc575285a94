<?xml version="1.0" encoding="UTF-8"?>
<!--
  Builds Beam's job server for Flink (-P flink) or Spark (-P spark) as one jar. A job server is only
  Beam's runner and its engine behind the runner's own main class. Beam also publishes such jars,
  but they are so large that not every Maven mirror has them.
-->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>shardwright</groupId>
  <artifactId>job-server</artifactId>
  <version>0</version>

  <properties>
    <beam.version>2.77.0</beam.version>
    <spark.version>3.5.10</spark.version>
  </properties>

  <profiles>
    <profile>
      <id>flink</id>
      <properties>
        <main>org.apache.beam.runners.flink.FlinkJobServerDriver</main>
      </properties>
      <dependencies>
        <dependency>
          <groupId>org.apache.beam</groupId>
          <artifactId>beam-runners-flink-2.1</artifactId>
          <version>${beam.version}</version>
        </dependency>
        <dependency>
          <groupId>org.slf4j</groupId>
          <artifactId>slf4j-simple</artifactId>
          <version>2.0.16</version>
        </dependency>
      </dependencies>
    </profile>
    <profile>
      <id>spark</id>
      <properties>
        <main>org.apache.beam.runners.spark.SparkJobServerDriver</main>
      </properties>
      <dependencyManagement>
        <dependencies>
          <!-- Spark refuses a mixture of Jackson's versions. -->
          <dependency>
            <groupId>com.fasterxml.jackson</groupId>
            <artifactId>jackson-bom</artifactId>
            <version>2.15.2</version>
            <type>pom</type>
            <scope>import</scope>
          </dependency>
        </dependencies>
      </dependencyManagement>
      <dependencies>
        <dependency>
          <groupId>org.apache.spark</groupId>
          <artifactId>spark-core_2.12</artifactId>
          <version>${spark.version}</version>
        </dependency>
        <dependency>
          <groupId>org.apache.spark</groupId>
          <artifactId>spark-streaming_2.12</artifactId>
          <version>${spark.version}</version>
        </dependency>
        <dependency>
          <groupId>org.apache.beam</groupId>
          <artifactId>beam-runners-spark-3</artifactId>
          <version>${beam.version}</version>
          <exclusions>
            <exclusion>
              <groupId>org.apache.spark</groupId>
              <artifactId>*</artifactId>
            </exclusion>
          </exclusions>
        </dependency>
      </dependencies>
    </profile>
  </profiles>

  <build>
    <directory>${out}</directory>
    <plugins>
      <plugin>
        <artifactId>maven-shade-plugin</artifactId>
        <version>3.6.0</version>
        <executions>
          <execution>
            <phase>package</phase>
            <goals><goal>shade</goal></goals>
            <configuration>
              <outputFile>${out}/job-server.jar</outputFile>
              <createDependencyReducedPom>false</createDependencyReducedPom>
              <filters>
                <filter>
                  <artifact>*:*</artifact>
                  <!-- A dependency's signature does not hold for the merged jar. -->
                  <excludes>
                    <exclude>META-INF/*.SF</exclude>
                    <exclude>META-INF/*.DSA</exclude>
                    <exclude>META-INF/*.RSA</exclude>
                  </excludes>
                </filter>
              </filters>
              <transformers>
                <transformer implementation="org.apache.maven.plugins.shade.resource.ServicesResourceTransformer"/>
                <transformer implementation="org.apache.maven.plugins.shade.resource.ManifestResourceTransformer">
                  <mainClass>${main}</mainClass>
                </transformer>
              </transformers>
            </configuration>
          </execution>
        </executions>
      </plugin>
    </plugins>
  </build>
</project>
