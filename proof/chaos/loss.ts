import { execFile } from 'node:child_process'
import { setTimeout as sleep } from 'node:timers/promises'
import { promisify } from 'node:util'
import { backUp, emptyStore } from '../../harness/losses.js'
import { bookAt } from '../../harness/payments.js'
import { CLI } from '../../harness/processes.js'
import type { StartedStore } from '../../harness/stores.js'
import { ask, compare, drive, type Operation } from './load.js'

export interface Loss {
  readonly store: StartedStore
  readonly how: 'emptied' | 'restored'
}

export interface Aftermath {
  /** The operations whose keys the store may have lost. Once that is accepted, nothing protects them. */
  readonly forgotten: ReadonlySet<Operation>
  readonly problems: Record<string, readonly string[]>
}

const RETRIED_WHILE_STOPPED = 200

/** Makes the store forget under load, retries what it forgot, and then accepts the loss as an operator would. */
export async function loseKeys(
  { store, how }: Loss,
  operations: readonly Operation[],
  providerUrl: string,
  isInStore: (operation: Operation) => boolean,
): Promise<Aftermath> {
  const inBackup = new Set(how === 'restored' ? operations.filter(({ ending }) => ending) : [])
  const lose = how === 'restored' ? await backUp(store) : () => emptyStore(store)
  await sleep(1000)
  await lose()
  const forgotten = operations.filter((operation) => isInStore(operation) && !inBackup.has(operation))

  const answeredWhileStopped: string[] = []
  await drive(forgotten.filter(({ ending }) => ending).slice(-RETRIED_WHILE_STOPPED), async (operation) => {
    if (await ask(operation)) answeredWhileStopped.push(operation.order.reference)
    return true
  })
  const book = await bookAt(providerUrl)
  const problems = { answeredWhileStopped, paidTwiceBeforeAcceptance: compare(operations, book).paidTwice }

  await promisify(execFile)(process.execPath, [CLI, 'store', 'accept-loss', '--store', store.url, '--reason', how])
  return { forgotten: new Set(forgotten), problems }
}
