import type { Command } from 'commander'
import { type Copied, type CopyStage, copyStore } from '../../stores/kit/copy.js'
import { openStore, sqliteFileIn } from '../../stores/open.js'
import { storeOption } from './options.js'
import { printable } from './terminal.js'

const PROGRESS_EVERY_MS = 2000

/** What the store would log, these commands print themselves. */
export const QUIET = { info() {}, warn() {}, error() {} }

export function addCopyAndBackup(group: Command): void {
  group
    .command('copy')
    .description("move a paused store's keys to a new store, and verify them; any other store is only rehearsed")
    .argument('<from>', 'the URL of the store that has the keys')
    .argument('<to>', 'the URL of the new store, which is created')
    .option('--json', 'print JSON')
    .action(async (from: string, to: string, { json }: { json?: true }) => {
      const copied = await copy(from, to)
      console.log(json ? JSON.stringify(copied, null, 2) : summaryOf(copied))
      if (!copied.isMoved) process.exitCode = 1
    })
  group
    .command('backup')
    .description('write a SQLite store to a new file, while it serves')
    .argument('<file>', 'the file to write')
    .addOption(storeOption())
    .action(async (file: string, { store }: { store: string }) => {
      const path = sqliteFileIn(store)
      if (!path) throw new Error("store backup is for sqlite:FILE. Back any other store up with its server's own tools")
      const { backUpSqlite } = await import('../../stores/sqlite/backup.js')
      await backUpSqlite(path, sqliteFileIn(file) ?? file)
      console.log(printable(`Wrote ${file}. Before you restore it, read "Backups" in the manual's page on stores.`))
    })
}

async function copy(from: string, to: string): Promise<Copied> {
  let shownAt = performance.now()
  function show(stage: CopyStage, keys: number): void {
    if (performance.now() - shownAt < PROGRESS_EVERY_MS) return
    shownAt = performance.now()
    console.error(`${stage}: ${keys.toLocaleString('en')} keys`)
  }
  const source = await openStore(from, { create: false, logger: QUIET, isCommand: true })
  try {
    const target = await openStore(to, { create: true, logger: QUIET, isCommand: true, mayUpgrade: true })
    return await copyStore(source, target, show).finally(() => target.close())
  } finally {
    await source.close()
  }
}

function summaryOf({ keys, isMoved }: Copied): string {
  const count = `${keys.toLocaleString('en')} ${keys === 1 ? 'key' : 'keys'}`
  return isMoved
    ? `Copied and verified ${count}. Start the service on the new store. The old one will serve no more.`
    : `Copied ${count} as a rehearsal: the old store is not paused, so it is as it was, and the new one will not serve.\n` +
        'To finish, run "npx unavez store pause --store FROM", and then this again. It writes only what has changed.'
}
