import { validateHeaderName, validateHeaderValue } from 'node:http'
import { type Command, InvalidArgumentError, Option } from 'commander'
import { secretFrom } from '../../gateway/secret-files.js'

export const collect = (value: string, earlier: readonly string[] = []): string[] => [...earlier, value]

export const storeOption = (): Option =>
  new Option('--store <url>', 'sqlite:FILE, postgres://…, mysql://…, mongodb://… or redis://…')
    .env('UNAVEZ_STORE')
    .argParser((url) => {
      if (url.trim()) return url
      throw new InvalidArgumentError(
        'It is blank: write sqlite:FILE, postgres://…, mysql://…, mongodb://… or redis://…',
      )
    })

/** The store's URL may hold a password, so it may come from a file too. A flag wins over that. */
export function requireStore(command: Command): void {
  if (!command.options.some(({ envVar }) => envVar === 'UNAVEZ_STORE')) return
  if (command.getOptionValueSource('store') === 'cli') return
  const url = secretFrom(process.env, 'UNAVEZ_STORE')
  if (url === undefined) command.error("error: required option '--store <url>' not specified")
  command.setOptionValue('store', url)
}

/** Never a flag, since other users of a machine can read its command lines. */
export function secretsFromEnvironment(): string[] {
  return (secretFrom(process.env, 'UNAVEZ_SECRETS') ?? '').split(',').filter((secret) => secret.trim())
}

export function headersOf(flag: string, lines: readonly string[] = []): Record<string, string> {
  const headers: Record<string, string> = {}
  for (const line of lines) {
    const [name = '', value] = line.split(/:(.*)/s, 2).map((part) => part.trim())
    try {
      validateHeaderName(name)
      validateHeaderValue(name, value as string)
    } catch {
      // The line may hold a credential, so it is not repeated.
      throw new Error(`${flag} is not a header: write 'Name: value'`)
    }
    headers[name.toLowerCase()] = value ?? ''
  }
  return headers
}

export function wholeNumber(flag: string, text: string, least: number, most: number): number {
  if (/^\d+$/.test(text.trim()) && Number(text) >= least && Number(text) <= most) return Number(text)
  throw new Error(`${flag} is ${JSON.stringify(text)}: write a whole number from ${least} to ${most}`)
}

/** Resolves at the first SIGTERM or SIGINT. Later ones are ignored, since npm passes on a Ctrl-C that we get too. */
export function stopSignal(): Promise<NodeJS.Signals> {
  return new Promise((resolve) => process.on('SIGTERM', resolve).on('SIGINT', resolve))
}
