/** This version beside the last release, through each interface that the other parts time. Each has a store of its own. */
import { execFile } from 'node:child_process'
import { join } from 'node:path'
import { promisify } from 'node:util'
import { CLI, ROOT } from '../harness/processes.js'
import { startRedis } from '../harness/redis.js'
import { releasedVersion } from '../harness/released.js'
import { startServers } from '../harness/stores.js'
import { at, type Listening, listening, load, REPLAYED_KEYS, startServer } from './http.js'
import type { Job } from './load.js'
import { TENANT } from './payment.js'
import { type Contender, race, ratio, type Sample, type Timing, type Verdict } from './rounds.js'

const RELEASE = '0.2.0'

type Kind = 'sqlite' | 'postgres' | 'redis'
type Row = readonly [what: string, keys: Job['keys'], path: string]

const NEW_AND_REPLAYED: readonly Row[] = [
  ['new keys', 'new', '/pay'],
  ['replays', 'replay', '/pay'],
]
const STEPS: readonly Row[] = [
  ['one step', 'new', '/pay/1'],
  ['three steps', 'new', '/pay/3'],
]

/** A store that the version in `root` has created. */
export async function storeOf(root: string, kind: Kind): Promise<string> {
  // No rewrite of Redis's log, which would fall into somebody else's round.
  const { url } = await (kind === 'redis' ? startRedis({ 'auto-aof-rewrite-percentage': '0' }) : startServers(kind))
  const store = await (await import(`${root}/dist/index.js`)).openStore(url, { create: true })
  // The release reads even a new store through once, which is no part of its steady rate.
  if (root !== ROOT) await store.insert((await import(`${root}/dist/core/storage/catch-up.js`)).caughtUpRow())
  await store.close()
  return url
}

export async function besideRelease(timing: Timing): Promise<Verdict[]> {
  const released = await releasedVersion(RELEASE)
  const upstream = `http://127.0.0.1:${(await startServer('unguarded')).port}`
  const library = (server: string, kind: Kind) => async (root: string) =>
    listening('--import', 'tsx', `bench/${server}.ts`, 'unavez', await storeOf(root, kind), root)
  const gateway = async (root: string): Promise<Listening> => {
    const flags = ['--upstream', upstream, '--tenant', `fixed:${TENANT}`, '--port', '0', '--route', 'POST /pay']
    const cli = root === ROOT ? CLI : join(root, 'dist/cli/main.js')
    return listening(cli, 'gateway', ...flags, '--store', await storeOf(root, 'sqlite'))
  }

  const verdicts: Verdict[] = []
  for (const [name, start, rows] of [
    ['Fastify on Redis', library('server', 'redis'), NEW_AND_REPLAYED],
    ['Fastify on PostgreSQL', library('server', 'postgres'), NEW_AND_REPLAYED],
    ['Fastify on SQLite', library('server', 'sqlite'), NEW_AND_REPLAYED],
    ['Express on Redis', library('express-server', 'redis'), NEW_AND_REPLAYED],
    ['Fastify on PostgreSQL', library('stepped-server', 'postgres'), STEPS],
    ['Gateway on SQLite', gateway, [...NEW_AND_REPLAYED, ['pass-through', 'none', '/other'] as const]],
  ] as const) {
    const both = await Promise.all([start(released), start(ROOT)])
    for (const [what, keys, path] of rows) {
      if (keys === 'replay')
        for (const { port } of both) await load({ port, path, keys: 'remember', count: REPLAYED_KEYS })
      const title = `${name}, ${what}`
      const contenders = { [RELEASE]: at(both[0], keys, path), 'this version': at(both[1], keys, path) }
      const samples = await race(title, contenders, timing)
      verdicts.push(ratio(`${title}, against ${RELEASE}`, samples['this version'], samples[RELEASE], 1))
    }
    await Promise.all(both.map(({ process }) => process.kill()))
  }
  return verdicts
}

/** Each round starts two operations for each of its milliseconds, and lasts until they have all completed. */
export async function drainingBesideRelease(timing: Timing): Promise<Verdict[]> {
  const contenderIn = async (root: string): Promise<Contender> => {
    const url = await storeOf(root, 'postgres')
    const { port } = await listening('--import', 'tsx', 'bench/draining-server.ts', url, root)
    return async (ms) => (await fetch(`http://127.0.0.1:${port}/${2 * ms}`)).json() as Promise<Sample>
  }
  const title = 'Defined operations of three steps on PostgreSQL, started and drained'
  const contenders = {
    [RELEASE]: await contenderIn(await releasedVersion(RELEASE)),
    'this version': await contenderIn(ROOT),
  }
  const samples = await race(title, contenders, timing)
  return [ratio(`${title}, against ${RELEASE}`, samples['this version'], samples[RELEASE], 1.5)]
}

/** What one new key touches in Fastify on Redis. */
export async function pathOfOneKey(): Promise<Verdict[]> {
  const verdicts: Verdict[] = []
  for (const [name, root] of [
    [RELEASE, await releasedVersion(RELEASE)],
    ['this version', ROOT],
  ] as const) {
    const args = ['--import', 'tsx', 'bench/one-key.ts', await storeOf(root, 'redis'), root]
    const { stdout } = await promisify(execFile)(process.execPath, args)
    verdicts.push({ measure: `One new key in ${name}`, target: undefined, measured: stdout.trim(), met: true })
  }
  return verdicts
}
