// Streams an answer from Shoal, and carries on at the next address if a gateway is lost.
//
//   npm ci
//   node client.js "Why is the sky blue?" [HOST:PORT ...]

import { setTimeout as pause } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const MAX_FAILURES = 6; // in a row
const { UNAVAILABLE, RESOURCE_EXHAUSTED, INTERNAL, CANCELLED } = grpc.status;

const contract = fileURLToPath(new URL("../../protos/generation.proto", import.meta.url));
const definition = loadSync(contract, { keepCase: true, longs: String, defaults: true });
const { GenerationService } = grpc.loadPackageDefinition(definition).shoal.v1;

const metadata = new grpc.Metadata();
if (process.env.SHOAL_API_KEY) {
  metadata.set("authorization", `Bearer ${process.env.SHOAL_API_KEY}`);
}

/** Shoal's own errors carry a request id. Without one, it was the connection that broke. */
function worthRetrying({ code, metadata }) {
  const broke = [INTERNAL, CANCELLED].includes(code) && !metadata.get("x-request-id").length;
  return broke || code === UNAVAILABLE || code === RESOURCE_EXHAUSTED;
}

/** Yields the replies to `request`, none repeated and none missing. */
async function* generate(addresses, request) {
  const started = Date.now();
  const choices = []; // how much of each has arrived
  let resumed = {};
  let system_fingerprint = "";
  for (let attempt = 0, failures = 0; ; attempt++) {
    const client = new GenerationService(
      addresses[attempt % addresses.length],
      grpc.credentials.createInsecure(),
      { "grpc.keepalive_time_ms": 10_000, "grpc.max_receive_message_length": -1 },
    );
    const resume = { choices, system_fingerprint, elapsed_s: (Date.now() - started) / 1000 };
    const sent = choices.length ? { ...request, ...resumed, resume } : request;
    const call = client.GenerateStream(sent, metadata);
    try {
      for await (const reply of call) {
        failures = 0;
        const options = { ...request.options, seed: reply.seed };
        resumed = { request_id: reply.request_id, options };
        system_fingerprint = reply.system_fingerprint;
        for (const delta of reply.choices) {
          while (choices.length <= delta.index) choices.push({ token_ids: [] });
          const choice = choices[delta.index];
          choice.token_ids.push(...delta.token_ids);
          choice.text_offset = delta.text_offset;
          choice.finished = delta.finish_reason !== 0;
        }
        yield reply;
      }
      return;
    } catch (error) {
      if (!worthRetrying(error) || ++failures === MAX_FAILURES) throw error;
      await pause(100 * 2 ** failures);
    } finally {
      call.cancel();
      client.close();
    }
  }
}

const [question = "Why is the sky blue?", ...given] = process.argv.slice(2);
const request = {
  messages: [{ role: "user", content: question }],
  options: { max_new_tokens: 128, temperature: 0.7 },
};
try {
  for await (const reply of generate(given.length ? given : ["127.0.0.1:9000"], request)) {
    process.stdout.write(reply.choices[0]?.text ?? "");
    if (reply.usage) process.stdout.write(`\n[${reply.usage.completion_tokens} tokens]\n`);
  }
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
