import { readFileSync } from 'node:fs'
import { resolve } from 'node:path'
import { z } from 'zod'

const whole = (most: number, least = 1): z.ZodCoercedNumber =>
  z.coerce.number(`write a whole number from ${least} to ${most}`).int().min(least).max(most)
const port = whole(65_535, 0)
const milliseconds = whole(86_400_000)

const schema = z
  .object({
    PORT: port.default(3000),
    PROVIDER_PORT: port.default(3001),
    CONSOLE_PORT: port.optional(),
    HOST: z.string().default('127.0.0.1'),
    DATA_DIR: z
      .string()
      .default('data')
      .transform((path) => resolve(path)),
    DATABASE_URL: z
      .string()
      .regex(/^postgres(ql)?:\/\//, 'write postgres://user:password@host/database')
      .optional(),
    KEYS_URL: z.string().optional(),
    REDIS_URL: z
      .string()
      .regex(/^rediss?:\/\//, 'write redis://host:6379')
      .optional(),
    PROVIDER_URL: z.url({ protocol: /^https?$/ }).optional(),
    PUBLIC_URL: z.url({ protocol: /^https?$/ }).optional(),
    WEBHOOK_SECRET: z.string().min(16).optional(),
    ACCEPT_LOST_KEYS: z.string().optional(),
    PROVIDER_TIMEOUT_MS: milliseconds.default(10_000),
    SETTLE_DELAY_MS: milliseconds.default(5000),
    PAYIN_EXPIRY_MS: whole(365 * 86_400_000).default(86_400_000),
    SWEEP_INTERVAL_MS: milliseconds.default(2000),
    LEASE_MS: milliseconds.default(10_000),
    GRACE_MS: milliseconds.default(300_000),
    // 1,000 UVB in 2026. It is re-indexed each year.
    BREB_LIMIT: whole(1e12).default(12_110_000),
    LOG_LEVEL: z.enum(['debug', 'info', 'warn', 'error', 'silent']).default('info'),
    UNAVEZ_ADMIN_TOKEN: z.string().min(16).optional(),
    UNAVEZ_SECRETS: z
      .string()
      .transform((list) => list.split(','))
      .optional(),
  })
  .refine(({ PROVIDER_URL, WEBHOOK_SECRET }) => !PROVIDER_URL || WEBHOOK_SECRET, {
    path: ['WEBHOOK_SECRET'],
    message: 'with PROVIDER_URL, set it to the secret that the provider signs with',
  })

export type Settings = z.output<typeof schema>

const SECRETS = ['DATABASE_URL', 'KEYS_URL', 'REDIS_URL', 'WEBHOOK_SECRET', 'UNAVEZ_ADMIN_TOKEN', 'UNAVEZ_SECRETS']

/** The variable's value, or the text of the file that `NAME_FILE` names, whose lines are a list. */
function secretIn(env: NodeJS.ProcessEnv, name: string): string | undefined {
  const file = env[`${name}_FILE`]
  if (file === undefined) return env[name]
  if (env[name]?.trim()) throw new Error(`${name} and ${name}_FILE are both set: keep one`)
  let text: string
  try {
    text = readFileSync(file.trim(), 'utf8').trim()
  } catch (error) {
    // The path is left out, in case it is the secret itself.
    throw new Error(`${name}_FILE: its file cannot be read (${(error as NodeJS.ErrnoException).code})`)
  }
  if (!text || text.includes('\0')) throw new Error(`${name}_FILE: put the value in its file, as UTF-8`)
  return text.replace(/\s*\n\s*/g, ',')
}

export function readSettings(given: NodeJS.ProcessEnv): Settings {
  const env = { ...given, ...Object.fromEntries(SECRETS.map((name) => [name, secretIn(given, name)])) }
  const result = schema.safeParse(
    Object.fromEntries(Object.entries(env).map(([name, value]) => [name, value?.trim() || undefined])),
  )
  if (result.success) return result.data
  throw new Error(result.error.issues.map(({ path, message }) => `${path.join('.')}: ${message}`).join('\n'))
}
