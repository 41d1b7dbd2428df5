import { readFileSync } from 'node:fs'
import { type Command, Option } from 'commander'
import { toMilliseconds } from '../../engine/options.js'
import { isJson, textOf } from '../../fingerprint/json-text.js'
import { isLoopback } from '../../http/listen.js'
import { type ProfileName, profiles } from '../../http/profiles.js'
import { check, MOST_REQUESTS } from '../check/check.js'
import type { CheckFinding } from '../check/judgement.js'
import { runSigningCommand, type Signer } from '../check/target.js'
import { collect, headersOf } from './options.js'
import { printable, printableJson } from './terminal.js'

interface Flags {
  readonly body: string
  readonly header?: string[]
  readonly otherHeader?: string[]
  readonly sign?: string
  readonly otherSign?: string
  readonly profile: ProfileName
  readonly method: string
  readonly idPointer?: string
  readonly amountPointer?: string
  readonly timeout: string
  readonly yes?: true
  readonly json?: true
}

const EXIT_CODES = { holds: 0, fault: 1, 'could-not-tell': 2 } as const
const WORDS = { holds: 'ok', fault: 'FAULT', 'could-not-tell': 'could not tell', skipped: 'skipped' } as const

export function addCheck(program: Command): void {
  program
    .command('check <url>')
    .description('test whether an endpoint is really idempotent, with real requests')
    .requiredOption('-d, --body <json>', 'a request that succeeds, or @FILE')
    .option('-H, --header <header>', "as 'Name: value' (repeatable)", collect)
    .option('--other-header <header>', "a second tenant's credential, to look for a leak (repeatable)", collect)
    .option('--sign <command>', "a shell command that signs each request, and prints 'Name: value' lines")
    .option('--other-sign <command>', 'the same, for a second tenant')
    .addOption(
      new Option('--profile <name>', 'gives the header of the key').choices(Object.keys(profiles)).default('ietf'),
    )
    .addOption(new Option('--method <method>', 'of the sample').choices(['POST', 'PATCH', 'PUT']).default('POST'))
    .option('--id-pointer <pointer>', "where the response has the payment's id, as in /data/id")
    .option('--amount-pointer <pointer>', 'where the body has its amount')
    .option('--timeout <duration>', 'for each request', '30s')
    .option('--yes', 'send the requests though the URL is not on loopback')
    .option('--json', 'print the report as JSON')
    .addHelpText(
      'after',
      `
A signing command gets the body on its standard input, and REQUEST_METHOD, REQUEST_URL,
REQUEST_PATH (with the query) and REQUEST_KEY in its environment.

Exits 0 when all holds, 1 on a fault, and 2 when it could not tell.`,
    )
    // Commander exits with 1 for a mistyped flag, but here 1 means that the endpoint has a fault.
    .exitOverride(({ exitCode }) => process.exit(exitCode && EXIT_CODES['could-not-tell']))
    .action(run)
}

async function run(address: string, flags: Flags): Promise<void> {
  process.exitCode = EXIT_CODES['could-not-tell']
  if (!/^https?:\/\//i.test(address) || !URL.canParse(address)) throw new Error('The URL must be http://… or https://…')
  const url = new URL(address)
  const body = flags.body.startsWith('@') ? textOf(readFileSync(flags.body.slice(1))) : flags.body
  if (body === undefined || !isJson(body))
    throw new Error('--body is not JSON in UTF-8: write it as \'{"amount":100}\', or @FILE')
  const warning = `up to ${MOST_REQUESTS} real ${flags.method} requests to ${url.origin}${url.pathname}. Any of them may move money.`
  if (!flags.yes && !isLoopback(url.hostname))
    throw new Error(`This would send ${warning} Use a sandbox account, and add --yes.`)
  const pointer = (given?: string): string | undefined =>
    given && (given.startsWith('/') ? given : `/${given.replaceAll('.', '/')}`)
  const timeoutMs = toMilliseconds('--timeout', flags.timeout)
  const otherTenant = {
    headers: headersOf('--other-header', flags.otherHeader),
    sign: signerOf('--other-sign', flags.otherSign, timeoutMs),
  }
  const options = {
    url,
    body,
    method: flags.method,
    headers: headersOf('--header', flags.header),
    sign: signerOf('--sign', flags.sign, timeoutMs),
    otherTenant: flags.otherHeader || otherTenant.sign ? otherTenant : undefined,
    profile: profiles[flags.profile],
    idPointer: pointer(flags.idPointer),
    amountPointer: pointer(flags.amountPointer),
    timeoutMs,
  }
  console.error(`Sending ${warning}\n`)
  const report = await check(options, (finding) => flags.json || console.log(textFor(finding)))
  const ending = {
    holds: 'All that was tried holds.',
    fault: 'This endpoint has faults.',
    'could-not-tell': 'No fault was found, but some checks could not tell.',
  }
  const summary =
    report.requests === 1 ? 'Nothing was checked.' : `${ending[report.result]} ${report.requests} requests were sent.`
  console.log(flags.json ? printableJson(report, 2) : `\n${summary}`)
  process.exitCode = EXIT_CODES[report.result]
}

function signerOf(flag: string, command: string | undefined, timeoutMs: number): Signer | undefined {
  if (command === undefined) return undefined
  if (command.trim() === '') throw new Error(`${flag} is empty: write a command that prints 'Name: value' lines`)
  return async (request) =>
    headersOf(`A line that ${flag} printed`, await runSigningCommand(command, request, timeoutMs))
}

function textFor({ check: name, result, explanation, sent, received, cost }: CheckFinding): string {
  const lines = [`${WORDS[result].padEnd(15)}${name}: ${explanation}`]
  if (result === 'fault' || result === 'could-not-tell') {
    const details = [`sent: ${sent}`, ...received.map((reply) => `got:  ${reply}`), ...(cost ? [`cost: ${cost}`] : [])]
    lines.push(...details.map((detail) => ' '.repeat(17) + detail))
  }
  return lines.map(printable).join('\n')
}
