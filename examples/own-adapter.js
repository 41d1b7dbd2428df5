// A whole adapter, with the suite that it must pass.
import { once } from 'node:events'
import { createServer } from 'node:http'
import { Readable } from 'node:stream'
import { json } from 'node:stream/consumers'
import { pipeline } from 'node:stream/promises'
import { HeldResponse, isSafeMethod, mayStart, NodeRequest, Pass, prepare, Run, send } from 'unavez/adapter'
import { createAdapterSuite } from 'unavez/adapter-suite'

function idempotent(guard, options, handler) {
  const begin = prepare(guard, options)
  return async (req, res) => {
    if (isSafeMethod(req.method)) return handler(req, res)
    const run = await begin(req, new NodeRequest(req, req, req.url, res))
    if (run instanceof Pass) return handler(req, res)
    if (!(run instanceof Run)) return send(res, run)
    if (!mayStart(run, res)) return
    const held = new HeldResponse(run, res)
    try {
      await handler(req, held.draft)
    } catch (error) {
      await held.threw(error)
      held.draft.writeHead(500).end()
    }
  }
}

const { guard, app, cases } = createAdapterSuite()
const pay = idempotent(guard, { tenant: 'shop' }, async (req, res) => {
  const answer = await app.work(guard.operationOf(req), await json(req))
  res.writeHead(answer.status ?? 201, answer.headers)
  await pipeline(Readable.from(answer.chunks ?? JSON.stringify(answer.json)), res)
})
const server = createServer((req, res) => {
  // The suite's stand-in for a timeout outside the guard.
  app.interruption?.then(() => res.writeHead(429, { 'retry-after': '1' }).end())
  pay(req, res)
})

await once(server.listen(0, '127.0.0.1'), 'listening')
for (const { run } of cases) await run(server)
console.log('passed') // passed
server.close()
await guard.close()
