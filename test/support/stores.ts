import { onTestFinished } from 'vitest'
import { startLink } from '../../harness/link.js'
import { until } from '../../harness/processes.js'
import { openStore } from '../../src/index.js'
import { silent, unavez } from './http.js'

/** A store for the length of one test. */
export async function opened(url, options = {}) {
  const store = await openStore(url, { logger: silent, ...options })
  onTestFinished(() => store.close())
  return store
}

/** A link to a server. `before` holds back the next data that has this text until `event` is over. */
export async function linkThatCanPause(port) {
  const waiting = []
  const link = await startLink(
    () => port,
    (_direction, data) => (waiting[0] && data.includes(waiting[0].text) ? waiting.shift().run() : 'pass'),
  )
  onTestFinished(() => link.close())
  const before = (text, event) =>
    new Promise((resolve, reject) => waiting.push({ text, run: () => event().then(resolve, reject) }))
  return { port: link.port, before }
}

export const readinessOf = async ({ admin }) => (await (await fetch(`${admin}/readyz`)).json()).status

export const untilReady = (gateway) => until('it is ready', async () => (await readinessOf(gateway)) === 'ready')

export const acceptLoss = (url, options?, ...flags) =>
  unavez(['store', 'accept-loss', '--store', url, '--reason', 'reconciled by hand', '--by', 'Ana', ...flags], options)

export const row = (key, changes = {}) => ({
  tenant: 't',
  key,
  revision: 1,
  open: false,
  body: Buffer.of(1),
  claimedAt: undefined,
  lifetime: 60_000,
  ...changes,
})
