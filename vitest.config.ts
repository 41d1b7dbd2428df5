import { readdirSync, readFileSync } from 'node:fs'
import { defineConfig } from 'vitest/config'
import { BaseSequencer, type TestSpecification } from 'vitest/node'

/** These take longest. A run would end on one core if it came to one of them last. */
const SLOWEST = /(durable|lost-writes|page|docs|stores|store-copy|checkout|faults|clock-leaps)\.test\.ts$/

class SlowestFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]): Promise<TestSpecification[]> {
    const rank = ({ moduleId }: TestSpecification): number => (SLOWEST.test(moduleId) ? 0 : 1)
    return (await super.sort(files)).sort((one, other) => rank(one) - rank(other))
  }
}

const FILES = readdirSync('test', { recursive: true })
  .map((name) => `test/${name}`)
  .filter((file) => file.endsWith('.test.ts'))

function hasLongTests(file: string): boolean {
  return readFileSync(file, 'utf8').includes('/support/long.js')
}

/** Mocks, database servers, and what a whole process shares. */
const NEEDS_OWN_PROCESS = /\bvi\.|harness\/(stores|postgres|redis|mysql|mongodb)|@opentelemetry|process\.on/

/** Such a file takes less time to run than to load, so it shares a process with the others. */
function isLight(file: string): boolean {
  const isOfCore = /^test\/(engine|http|model|fingerprint|fuzz|ops\/keys)\//.test(file)
  return isOfCore && !NEEDS_OWN_PROCESS.test(readFileSync(file, 'utf8'))
}

export default defineConfig(({ mode }) => {
  // To load every other file, only to skip its tests, would take a minute.
  const files = mode === 'long' ? FILES.filter(hasLongTests) : FILES
  const light = mode === 'long' ? [] : files.filter(isLight)
  const common = {
    tags: [{ name: 'long', description: 'Left to `npm run test:long`. See test/support/long.ts.' }],
    setupFiles: 'test/support/clean-up.ts',
    // The payments app imports the built package, as a user's would.
    server: { deps: { external: [/\/dist\//] } },
    testTimeout: 90_000,
    hookTimeout: 120_000,
    expect: { poll: { timeout: 30_000 } },
  }
  return {
    test: {
      tags: common.tags,
      globalSetup: 'test/support/programs.ts',
      // Tests spend about a third of their time waiting, so three keep two cores busy. More would strain real deadlines.
      maxWorkers: 3,
      sequence: { sequencer: SlowestFirst },
      projects: [
        { test: { ...common, name: 'isolated', include: files, exclude: light } },
        { test: { ...common, name: 'light', include: light, isolate: false } },
      ],
    },
  }
})
