/** unavez beside two other libraries, on Redis. */
import { once } from 'node:events'
import { type AddressInfo, connect, createServer, type Socket } from 'node:net'
import { startRedis } from '../harness/redis.js'
import { at, type Listening, listening, load, REPLAYED_KEYS } from './http.js'
import { fastest, race, ratio, type Timing, type Verdict } from './rounds.js'

const SERVERS = { Fastify: 'bench/server.ts', Express: 'bench/express-server.ts' }
const TARGETS = { Fastify: { new: 0.75, replay: 0.95 }, Express: { new: 0.7, replay: 1 } }
const DELAY_MS = 1

export async function besidePeers(
  timing: Timing,
  framework: keyof typeof SERVERS,
  redis: 'near' | 'far',
): Promise<Verdict[]> {
  const start = (kind: string, url = ''): Promise<Listening> =>
    listening('--import', 'tsx', SERVERS[framework], kind, url)
  const onRedis = async (kind: string): Promise<Listening> => {
    // No rewrite of the log, which would fall into somebody else's round.
    const { url } = await startRedis({ 'auto-aof-rewrite-percentage': '0' })
    return start(kind, redis === 'far' ? await behindSlowLink(url) : url)
  }
  const [bare, ours, nodeIdempotency, powertools] = await Promise.all([
    start('unguarded'),
    onRedis('unavez'),
    onRedis('node-idempotency'),
    onRedis('powertools'),
  ])
  for (const { port } of [ours, nodeIdempotency, powertools])
    await load({ port, path: '/pay', keys: 'remember', count: REPLAYED_KEYS })

  const verdicts: Verdict[] = []
  for (const keys of ['new', 'replay'] as const) {
    const where = redis === 'far' ? `Redis ${DELAY_MS} ms away` : 'Redis'
    const title = `${framework} on ${where}, ${keys === 'new' ? 'new keys' : 'replays'}`
    const contenders = {
      'unguarded handler': at(bare, 'new'),
      unavez: at(ours, keys),
      '@node-idempotency/core': at(nodeIdempotency, keys),
      Powertools: at(powertools, keys),
    }
    const samples = await race(title, contenders, timing)
    const peer = fastest(samples['@node-idempotency/core'], samples.Powertools)
    const target = redis === 'near' ? TARGETS[framework][keys] : undefined
    verdicts.push(ratio(`${title}, against the faster peer`, samples.unavez, peer, target))
  }
  return verdicts
}

/** The URL of a relay that holds each piece of data back, in either direction. Pieces travel side by side, as on a wire. */
async function behindSlowLink(url: string): Promise<string> {
  const target = new URL(url)
  const carry = (from: Socket, to: Socket): void => {
    from.on('data', (data) => setTimeout(() => to.write(data), DELAY_MS))
    from.on('error', () => {}).on('close', () => to.destroy())
  }
  const relay = createServer({ noDelay: true }, (near) => {
    const far = connect({ host: target.hostname, port: Number(target.port), noDelay: true })
    carry(near, far)
    carry(far, near)
  })
  await once(relay.listen(0, '127.0.0.1'), 'listening')
  return Object.assign(new URL(url), { port: (relay.address() as AddressInfo).port }).href
}
