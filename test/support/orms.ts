import { randomUUID } from 'node:crypto'
import { ROOT, until } from '../../harness/processes.js'
import { waysOn } from '../fixtures/orm/ways.js'
import { latch, run, silent } from './http.js'

const WAYS = ['route', 'once', 'step']

/** Generating a client needs no engine. Naming one that exists keeps Prisma from downloading its own. */
export async function generatePrismaClient() {
  const env = {
    CHECKPOINT_DISABLE: '1',
    PRISMA_HIDE_UPDATE_MESSAGE: '1',
    PRISMA_SCHEMA_ENGINE_BINARY: process.execPath,
  }
  const generate = ['node_modules/prisma/build/index.js', 'generate', '--schema', 'test/fixtures/orm/schema.prisma']
  const { code, stderr } = await run(process.execPath, generate, { cwd: ROOT, env })
  if (code !== 0) throw new Error(`prisma generate failed: ${stderr}`)
}

/** What one tenant's route, `once` and step give, while another has twelve slow operations, and what those then give. */
export async function besideSlowTenant(store, credit) {
  const [key, slow] = [randomUUID(), latch()]
  let asked = 0
  const counting = { ...store, begin: (...given) => ++asked && store.begin(...given) }
  const busy = waysOn(counting, { logger: silent, storeTimeout: '1m' }, 'busy')
  const quiet = waysOn(store, { logger: silent }, 'quiet')
  const call = (ways, n, before?) =>
    ways[WAYS[n % 3]](`${key}-${n}`, async (transaction) => {
      await before
      await credit(key, transaction)
    }).catch((error) => error.message)

  const slowAnswers = Promise.all(Array.from({ length: 12 }, (_, n) => call(busy, n, slow)))
  await until('each slow operation has asked for its transaction', () => asked === 12)
  const quietAnswers = await Promise.all(WAYS.map((_, n) => call(quiet, n)))
  slow.open()
  const answers = { quiet: quietAnswers, busy: await slowAnswers }
  await Promise.all([busy.close(), quiet.close()])
  return { key, answers }
}

export const ALL_DONE = { quiet: Array(3).fill('done'), busy: Array(12).fill('done') }
