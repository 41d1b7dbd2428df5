/** The flags of `keys resolve`. */
import { readFileSync } from 'node:fs'
import { type Command, Option } from 'commander'
import type { Spelling } from '../console/settle.js'
import { typedResponse } from '../console/typed-response.js'
import { typedValue } from '../console/typed-value.js'
import type { KeyVerdict } from '../keys/keys.js'
import { collect, headersOf, wholeNumber } from './options.js'

export interface VerdictFlags {
  readonly step?: string
  readonly executed?: true
  readonly notExecuted?: true
  readonly force?: true
  readonly valueFile?: string
  readonly status?: string
  readonly bodyFile?: string
  readonly header?: string[]
}

const RESPONSE_FLAGS = ['status', 'bodyFile', 'header']

export const SPELLING: Spelling = {
  step: (name) => `--step ${shellWord(name)}`,
  value: '--value-file FILE',
  response: '--status N --body-file FILE',
  force: 'add --force',
}

export function addVerdictOptions(command: Command): void {
  command
    .option('--step <name>', 'the step that is in doubt, if the key has one')
    .option('--executed', 'money moved: give --value-file, or --status and --body-file')
    .addOption(
      new Option('--value-file <file>', 'what the step or the work of once would have returned, as JSON').conflicts(
        RESPONSE_FLAGS,
      ),
    )
    .option('--status <n>', "of the response that a route's retries get")
    .option('--body-file <file>', 'the body of that response')
    .option('--header <header>', "a header of that response, as 'Name: value' (repeatable)", collect)
    .addOption(
      new Option('--not-executed', 'it did not and never can: the work or the step may run again').conflicts([
        'executed',
        'valueFile',
        ...RESPONSE_FLAGS,
      ]),
    )
    .option('--force', 'accept --not-executed before the grace period ends')
}

export function verdictOf({ executed, notExecuted, valueFile, status, bodyFile, header }: VerdictFlags): KeyVerdict {
  if (notExecuted) return { outcome: 'not-executed' }
  if (executed && valueFile) return { outcome: 'executed', json: typedValue(readFileSync(valueFile)) }
  if (!executed || !status || !bodyFile) {
    throw new Error(
      `Give a verdict: --executed ${SPELLING.value} for a step or once, --executed ${SPELLING.response} for a route, or --not-executed`,
    )
  }
  const response = typedResponse(
    wholeNumber('--status', status, 200, 599),
    headersOf('--header', header),
    readFileSync(bodyFile),
  )
  return { outcome: 'executed', response }
}

/** A step's name may come from a request, and a person will paste this into a shell. */
function shellWord(text: string): string {
  return /^[\w.:/-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`
}
