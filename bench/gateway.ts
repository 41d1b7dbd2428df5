/** The gateway beside the last release, and beside what a user would build in its place. */
import { join } from 'node:path'
import { ROOT } from '../harness/processes.js'
import { startRedis } from '../harness/redis.js'
import { releasedVersion } from '../harness/released.js'
import { at, gatewayOn, listening, load, REPLAYED_KEYS, startGateway, startServer } from './http.js'
import { storeOf } from './released.js'
import { IN_FLIGHT, race, ratio, type Timing, type Verdict } from './rounds.js'

const RELEASE = '0.2.0'
const KEPT = '--upstream-keep-alive'

export async function gateway(timing: Timing): Promise<Verdict[]> {
  const { port } = await startServer('unguarded')
  return [
    ...(await besideRelease(port, timing)),
    ...(await besideOwnProxy(port, timing)),
    ...(await passingThrough(port, timing)),
  ]
}

async function besideRelease(upstream: number, timing: Timing): Promise<Verdict[]> {
  const root = await releasedVersion(RELEASE)
  const [released, ours, kept] = await Promise.all([
    gatewayOn(await storeOf(root, 'sqlite'), upstream, [], join(root, 'dist/cli/main.js')),
    startGateway(upstream),
    startGateway(upstream, KEPT),
  ])
  const verdicts: Verdict[] = []
  // The crowd goes first, since a lone caller would take long to warm the code up.
  for (const [who, callers, target] of [
    [`${IN_FLIGHT} callers`, IN_FLIGHT, 1.25],
    ['one caller', 1, 2.5],
  ] as const) {
    const title = `Gateway on SQLite, new keys, ${who}`
    const contenders = {
      [RELEASE]: at(released, 'new', '/pay', callers),
      'this version': at(ours, 'new', '/pay', callers),
      [KEPT]: at(kept, 'new', '/pay', callers),
    }
    const samples = await race(title, contenders, timing)
    verdicts.push(
      ratio(`${title}, against ${RELEASE}`, samples['this version'], samples[RELEASE], target),
      ratio(`${title}, with ${KEPT}, against the default of ${RELEASE}`, samples[KEPT], samples[RELEASE]),
    )
  }
  await Promise.all([released, ours, kept].map(({ process }) => process.kill()))
  return verdicts
}

/** Each contender has its own Redis, which syncs every write. */
async function besideOwnProxy(upstream: number, timing: Timing): Promise<Verdict[]> {
  // No rewrite of the log, which would fall into somebody else's round.
  const { url } = await startRedis({ 'auto-aof-rewrite-percentage': '0' })
  const all = await Promise.all([
    listening('--import', 'tsx', 'bench/idempotent-proxy.ts', url, `http://127.0.0.1:${upstream}`),
    gatewayOn(await storeOf(ROOT, 'redis'), upstream),
    gatewayOn(await storeOf(ROOT, 'redis'), upstream, [KEPT]),
  ])
  const [peer, ours, kept] = all
  for (const { port } of [peer, ours]) await load({ port, path: '/pay', keys: 'remember', count: REPLAYED_KEYS })
  const contenders = {
    'Fastify proxy, new keys': at(peer, 'new'),
    'new keys': at(ours, 'new'),
    'new keys, kept connections': at(kept, 'new'),
    'Fastify proxy, replays': at(peer, 'replay'),
    replays: at(ours, 'replay'),
  }
  const samples = await race('Gateway on Redis', contenders, timing)
  await Promise.all(all.map(({ process }) => process.kill()))
  const against = 'against a Fastify proxy with @node-idempotency/core'
  const peers = samples['Fastify proxy, new keys']
  return [
    ratio(`Gateway on Redis, new keys, ${against}`, samples['new keys'], peers),
    ratio(`Gateway on Redis, new keys, with ${KEPT}, ${against}`, samples['new keys, kept connections'], peers),
    ratio(`Gateway on Redis, replays, ${against}`, samples.replays, samples['Fastify proxy, replays']),
  ]
}

async function passingThrough(upstream: number, timing: Timing): Promise<Verdict[]> {
  const [ours, peer] = await Promise.all([
    startGateway(upstream),
    startServer('http-proxy', `http://127.0.0.1:${upstream}`),
  ])
  const contenders = {
    '@fastify/http-proxy': at(peer, 'none', '/other'),
    'pass-through': at(ours, 'none', '/other'),
    'new keys': at(ours, 'new'),
  }
  const samples = await race('Gateway on SQLite', contenders, timing)
  const passed = samples['pass-through']
  return [
    ratio('Gateway on SQLite, new keys, against its pass-through', samples['new keys'], passed),
    ratio('Gateway pass-through, against @fastify/http-proxy', passed, samples['@fastify/http-proxy'], 1),
  ]
}
