// An API whose `/large/N` answers with N MiB: large-server.ts [STORE]. With a store it guards itself. It prints its port.
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http'
import type { AddressInfo } from 'node:net'
import { idempotent } from '../dist/adapters/node.js'
import { createGuard, openStore } from '../dist/index.js'

/** One buffer serves every answer, so that the memory which is measured is the guard's. */
const BYTES = Buffer.alloc(9 * 2 ** 20, 'x')

function answer(req: IncomingMessage, res: ServerResponse): void {
  req.resume().on('end', () => {
    const [, route, mebibytes] = req.url?.split('/') ?? []
    if (route === 'pay') res.writeHead(201).end('{}')
    else if (route === 'large') res.writeHead(201).end(BYTES.subarray(0, Number(mebibytes) * 2 ** 20))
    else if (route !== 'never') res.writeHead(404).end(`Cannot POST ${req.url}`)
  })
}

const [url, profile] = process.argv.slice(2) as [string?, ('ietf' | 'cord')?]
const guard = url && createGuard({ store: await openStore(url), profile })
const tenant = (req: IncomingMessage): string | undefined => req.headers.authorization
const server = createServer(guard ? idempotent(guard, { tenant }, answer) : answer)
server.listen({ port: 0, host: '127.0.0.1', backlog: 4096 }, () =>
  console.log(`listening on http://127.0.0.1:${(server.address() as AddressInfo).port}`),
)
