import { randomBytes } from 'node:crypto'
import type { Command } from 'commander'
import { secretFrom } from '../../gateway/secret-files.js'
import { openStore } from '../../stores/open.js'
import type { Operator } from '../console/operators.js'
import { collect, secretsFromEnvironment, stopSignal, storeOption, wholeNumber } from './options.js'

interface Flags {
  readonly store: string
  readonly port: string
  readonly host: string
  readonly allowedHost?: string[]
}

export function addConsole(program: Command): void {
  program
    .command('console')
    .description('find unknown and paused keys, and settle them, in a browser')
    .addOption(storeOption())
    .option('--port <port>', 'to listen on', '8081')
    .option('--host <address>', 'to listen on', '127.0.0.1')
    .option('--allowed-host <name>', 'a name by which a proxy reaches the console (repeatable)', collect)
    .addHelpText(
      'after',
      '\nThe token is UNAVEZ_ADMIN_TOKEN, or a new one in the printed link. Or give each person one, as NAME=TOKEN,NAME=TOKEN in UNAVEZ_OPERATORS and UNAVEZ_READ_ONLY_OPERATORS. UNAVEZ_SECRETS opens encrypted responses and values. Each can come from a file, as UNAVEZ_SECRETS_FILE.',
    )
    .action(async (flags: Flags) => {
      const { startAdmin } = await import('../console/admin.js')
      const port = wholeNumber('--port', flags.port, 0, 65_535)
      const chosen = secretFrom(process.env, 'UNAVEZ_ADMIN_TOKEN')?.trim()
      const operators = await operatorsFromEnvironment()
      const secrets = secretsFromEnvironment()
      const madeUp = chosen || operators.length > 0 ? undefined : randomBytes(24).toString('base64url')
      const stopped = stopSignal()
      const store = await openStore(flags.store, { create: false, isCommand: true })
      const admin = await startAdmin({
        store,
        token: chosen || madeUp,
        operators,
        port,
        host: flags.host,
        allowedHosts: flags.allowedHost,
        secrets,
      })
      console.log(`The console is at ${admin.url}/${madeUp ? `#token=${madeUp}` : ''}`)
      await stopped
      await admin.close()
      await store.close()
    })
}

async function operatorsFromEnvironment(): Promise<Operator[]> {
  const { namedTokens, OPERATOR_FORM, operatorsOf } = await import('../../gateway/values.js')
  const read = (variable: string) => {
    const { data } = namedTokens.safeParse(secretFrom(process.env, variable)?.trim() || [])
    if (data) return data
    throw new Error(`${variable} is not valid: write ${OPERATOR_FORM}`)
  }
  return operatorsOf(read('UNAVEZ_OPERATORS'), read('UNAVEZ_READ_ONLY_OPERATORS'))
}
